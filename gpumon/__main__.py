if __name__ == "__main__":
    from gpumon.cli import main

    main()
