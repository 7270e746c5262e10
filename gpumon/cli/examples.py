"""The examples that end each command's help."""

import click

EXAMPLES: dict[str, dict[str, str]] = {
    "": {
        "tune spec.py --max-rss 8G": "Tune your own kernel, and replace any worker over 8 GiB.",
        "run --restarts 10 -- python tune.py": "Watch your script, and restart it if it crashes.",
        "attach 4242": "Watch a job that is already running.",
        "export sweep -o report.html": "Make a report to send to a colleague.",
        "tune --help": "Show a command's options and examples.",
    },
    "tune": {
        "tune": "Tune the built-in suite for this machine.",
        "tune spec.py --workers 4 --max-rss 8G --out sweep": "Keep the run in ./sweep.",
        "tune spec.py --python ~/envs/torch --budget 2h --gui": (
            "Search for two hours in another environment, and watch in the window."
        ),
        "tune spec.py --search model": "Try only the configs that may win, and stop by itself.",
        "tune spec.py --warm-start a100": "The same, starting from another GPU's run.",
        "tune matmul --target cuda:90": "Only compile, which needs no GPU.",
        "tune spec.py --slurm 8 --sbatch '--gpus=1 --time=2:00:00'": "Run on 8 GPUs of a cluster.",
        "tune spec.py --shard 0/4 --out sweep": "Run the first of four shards yourself.",
    },
    "run": {
        "run -- python tune.py": "Record the script's memory and its tuner's timings.",
        "run --max-rss 4G --restarts 10 -- python tune.py": (
            "Cap the script's workers, and restart it if a config crashes it."
        ),
        "run --tune -- python train.py": "Tune the script's Triton kernels in gpumon's workers.",
        "run --tune --kernel add --space BLOCK=256,1024 -- python train.py": (
            "Try one kernel with values that it does not ship."
        ),
        "run --winners sweep -- python train.py": "Use a run's winners in place of tuning again.",
        "run --gui -- env BEAM=2 python train.py": "Watch a tinygrad search in the window.",
    },
    "attach": {
        "attach 4242 --gui": "Watch process 4242 and its children in the window.",
        "attach 4242 --log search.log --detach": "Record in the background, with a log's timings.",
        "attach 4242 --max-total 48G --on-limit pause": "Pause the job if it passes 48 GiB.",
    },
    "resume": {
        "resume sweep": "Continue the sweep in ./sweep, after a stop or a reboot.",
        "resume sweep --allow-changes": "Continue the sweep although its spec was edited.",
    },
    "ctl": {
        "ctl sweep restart-workers": "Free what the workers have leaked.",
        "ctl sweep set --workers 4 --max-rss 8G": "Change the limits of a live sweep.",
        "ctl sweep stop": "End the sweep now. It can be resumed later.",
    },
    "ctl restart-workers": {
        "ctl sweep restart-workers": "Replace every worker, and lose no candidate.",
        "ctl sweep restart-workers --worker 2 --now": "Replace a worker that is stuck.",
    },
    "ctl restart-job": {"ctl search restart-job": "Free all that the job has leaked."},
    "ctl inspect": {
        "ctl search inspect": "Name the lines whose memory piles up.",
        "ctl sweep inspect --worker 2 --for 1m": "Trace one worker for a minute.",
    },
    "ctl set": {
        "ctl sweep set --max-tasks 50 --timeout 90s": "Set two limits at once.",
        "ctl sweep set --max-rss none": "Lift a limit.",
    },
    "ctl pause": {"ctl sweep pause": "Let the running candidates finish, then wait."},
    "ctl continue": {"ctl sweep continue": "Start candidates again."},
    "ctl stop": {
        "ctl sweep stop": "Stop a sweep.",
        "ctl search stop --yes": "End an attached job and its children.",
    },
    "ctl detach": {"ctl search detach": "End the recording, and not the job."},
    "list": {
        "list": "Show each run's health, progress and ending.",
        "list --json": "Print the list as JSON, for a script.",
        "list gpu-box:": "Show the runs on another host, over ssh.",
    },
    "logs": {
        "logs latest": "Print the output of the run that was started last.",
        "logs gpu-box:tune.py --follow": "Follow a job's output on another host, by its name.",
    },
    "open": {
        "open sweep": "Show a run, live or finished.",
        "open gpu-box:sweep": "Watch a run on another host, over ssh.",
        "open before.gpumon memory.csv": "Show an archive and another tool's log.",
    },
    "watch": {
        "watch latest": "Follow the run that was started last. Press q to leave it running.",
        "watch gpu-box:sweep": "Follow a run on another host, over ssh.",
        "watch sweep --once": "Print one frame, for a log or a message.",
    },
    "report": {
        "report sweep": "Print the findings, winners and failures.",
        "report sweep --triton": "Print the winners, ready to paste into @triton.autotune.",
        "report memory.csv --max-total 64G": "Find a log's leaks, and when they reach 64 GiB.",
    },
    "export": {
        "export sweep -o trials.csv": "Write a row for each candidate.",
        "export sweep -o winners.py": "Write the winners as a module, for a program to apply.",
        "export sweep -o report.html": "Make one page, to attach to a bug report.",
        "export sweep -o sweep.gpumon": "Pack the whole run, to open on another machine.",
        "export job -o job.gpumon --with-output": "The same, with what the job printed.",
        "export sweep -o rss.parquet --table samples --from 10m --to 2h": (
            "Write the memory readings from 10 min to 2 h, for pandas."
        ),
    },
    "compare": {
        "compare before after": "Show what got faster or slower, and how memory changed.",
        "compare baseline.gpumon nightly --fail-slower 5": "Fail CI if a kernel is 5% slower.",
    },
    "annotate": {
        "annotate sweep --name baseline --note 'Before the driver upgrade'": "Label a run.",
        "annotate sweep": "Show the run's name and note.",
    },
    "delete": {
        "delete sweep": "Show the run's size, and ask before deleting it.",
        "delete --yes first second": "Delete two runs from a script.",
    },
    "reproduce": {
        "reproduce sweep 17 -o crash.py": "Write a script that runs trial 17, for a debugger.",
    },
    "doctor": {
        "doctor": "Check the drivers, PyTorch, Triton, limits and Qt.",
        "doctor --gpu": "Prove on a GPU that timings and readings are right, for a bug report.",
        "doctor --python ~/envs/torch": "Check the environment that your workers will use.",
    },
    "desktop": {
        "desktop": "Add the launcher, the icon and the file type.",
        "desktop --remove": "Remove the launcher, the icon and the file type.",
    },
    "completion": {
        "completion bash > ~/.gpumon.bash": "Then, in ~/.bashrc: source ~/.gpumon.bash",
        "completion zsh > ~/.gpumon.zsh": "Then, after compinit in ~/.zshrc: source ~/.gpumon.zsh",
        "completion fish > ~/.config/fish/completions/gpumon.fish": "Fish loads it by itself.",
    },
}
"""By a command's words after ``gpumon``: each line to type, and what it does."""


def add_examples(command: click.Command, words: str) -> None:
    """To a command and to the actions that it holds. Doing so twice changes nothing."""
    if examples := EXAMPLES.get(words):
        lines = "\n".join(f"  gpumon {line}\n      {does}" for line, does in examples.items())
        block = f"\b\nExamples:\n{lines}"  # \b keeps click from wrapping it
        command.epilog = f"{(command.epilog or '').removesuffix(block).strip()}\n\n{block}".strip()
    if isinstance(command, click.Group):
        for name, action in command.commands.items():
            add_examples(action, f"{words} {name}")
