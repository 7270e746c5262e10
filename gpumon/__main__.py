import gc


def main() -> None:
    gc.set_threshold(50_000)  # collecting while modules load is a tenth of a command's start
    from gpumon import cli

    cli.main()


if __name__ == "__main__":
    main()
