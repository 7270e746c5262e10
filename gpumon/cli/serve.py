import click


@click.command("serve", hidden=True)
def command() -> None:
    """Answer a gpumon on another machine, on stdin and stdout. ssh runs this."""
    from gpumon.launch.serve.server import serve

    serve()
