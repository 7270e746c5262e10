"""Started by ``gpumon.launch.starting``. Spawn imports this module again in every worker."""

if __name__ == "__main__":
    from gpumon.backend.main import main

    main()
