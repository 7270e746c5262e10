import gc
import sys


class _WithoutPandas:
    """pyarrow imports pandas wherever that is installed, at a cost of 0.3 s and 35 MiB."""

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


def prepare_process() -> None:
    """For a process that is gpumon's alone, and runs none of the user's code."""
    gc.set_threshold(50_000)  # collecting while modules load is a tenth of a command's start
    sys.meta_path.insert(0, _WithoutPandas())


def main() -> None:
    prepare_process()
    from gpumon import cli

    cli.main()


if __name__ == "__main__":
    main()
