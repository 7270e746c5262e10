<?xml version="1.0" encoding="UTF-8"?>
<component type="desktop-application">
  <id>local.gpumon.gpumon</id>
  <name>gpumon</name>
  <summary>Tune GPU kernels and catch memory leaks</summary>
  <metadata_license>MIT</metadata_license>
  <project_license>MIT</project_license>
  <description>
    <p>
      Tunes Triton and PyTorch kernels in isolated workers, or watches your own Triton, Inductor or
      tinygrad script, on this machine or over ssh.
    </p>
    <ul>
      <li>Plots timings, host memory and GPU memory live</li>
      <li>Names a leak, and forecasts when memory runs out</li>
      <li>Restarts or caps workers without losing a measurement</li>
      <li>Compares runs, and exports them as tables, traces and reports</li>
    </ul>
  </description>
  <launchable type="desktop-id">gpumon.desktop</launchable>
  <icon type="stock">gpumon</icon>
  <categories>
    <category>Development</category>
    <category>Profiling</category>
  </categories>
  <provides>
    <binary>gpumon</binary>
    <mediatype>application/x-gpumon</mediatype>
  </provides>
  <content_rating type="oars-1.1"/>
</component>
