<?xml version="1.0" encoding="UTF-8"?>
<mime-info xmlns="http://www.freedesktop.org/standards/shared-mime-info">
  <mime-type type="application/x-gpumon">
    <comment>gpumon run</comment>
    <sub-class-of type="application/zip"/>
    <icon name="gpumon"/>
    <magic priority="70">
      <match type="string" offset="0" value="PK\003\004">
        <match type="string" offset="30" value="mimetypeapplication/x-gpumon"/>
      </match>
    </magic>
    <glob pattern="*.gpumon"/>
  </mime-type>
</mime-info>
