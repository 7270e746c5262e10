"""GPU readings through the real pynvml and amdsmi, on the stand-in drivers."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest
from support import GIB, GPUMON, MIB, Run, gpumon, grid_spec, reached, wait_for

from gpumon.findings.kinds import in_words
from gpumon.protocol import metrics
from gpumon.protocol.events import Sample
from gpumon.sensors import amd_sysfs
from gpumon.sensors.gpu_source import GpuSource

NVIDIA, AMD = "gpu 0 uuid=GPU-n used=1G", "gpu 1 vendor=amd uuid=a used=2G"


@pytest.fixture
def waiting(tmp_path, start):
    """Starts a run whose one worker waits. Returns it, and that worker's PID."""

    def begin():
        run = start(grid_spec(tmp_path, 1, "wait_at('gate')"), "--workers", 1)
        return run, reached(tmp_path, "gate")

    return begin


def used(state):
    return {uuid: series.last for uuid, series in state.curves.of(metrics.GPU_USED).items()}


def sensors(state):
    return {key[1]: each.found.active for key, each in state.findings.items() if key[0] == "sensor"}


def read(vendor):
    """One full answer of a real sampler."""
    source = GpuSource(vendor)
    try:
        return wait_for(lambda: (a := source.receive() or source.ask()) and not a.pending and a)
    finally:
        source.close()


def test_both_vendors_give_every_reading(drivers, waiting):
    health = "util=97 temp=71 power=612 clock=1410 mem_clock=2619"
    cards = [
        f'gpu 0 name="Big" uuid=GPU-n total=80G used=9G reserved=512M {health} throttle=33',
        f'gpu 1 vendor=amd name="Red" uuid=a total=192G used=9G {health} throttle=36',
    ]
    drivers(*cards)
    run, pid = waiting()
    ours = [f"proc 0 pid={pid} mem=3G type=CG", f"proc 1 pid={pid} mem=3G"]
    drivers(*cards, *ours, *(f"proc {n} pid={os.getpid()} mem=5G" for n in (0, 1)))
    run.until(lambda state: state.processes.workers[1].gpu_bytes == 6 * GIB)
    expected = {
        "used_bytes": 9 * GIB,
        "peak_used_bytes": 9 * GIB,
        "job_bytes": 3 * GIB,
        "utilisation_percent": 97,
        "temperature_c": 71,
        "power_w": 612,
        "power_limit_w": 300,
        "clock_mhz": 1410,
        "memory_clock_mhz": 2619,
        "throttle": "heat",
    }
    gpus = run.report()["gpus"]
    assert [{key: gpu[key] for key in expected} for gpu in gpus] == [expected, expected]
    assert [(gpu["name"], gpu["total_bytes"] // GIB) for gpu in gpus] == [("Big", 80), ("Red", 192)]
    gpumon("export", run.path, "--table", "samples", "-o", "samples.jsonl")
    rows = [json.loads(line) for line in Path("samples.jsonl").read_text().splitlines()]
    assert {(row["source"], row["value"]) for row in rows if row["metric"] == "gpu_used_bytes"} == {
        ("GPU-n", 9 * GIB),
        ("a", 9 * GIB),
    }


@pytest.mark.parametrize("vendor", ["nvidia", "amd"])
def test_what_is_not_reported_is_unknown_and_no_fault(drivers, vendor):
    missing = "total=na util=na temp=na power=na clock=na mem_clock=na throttle=na hotspot=na"
    drivers(f"gpu 0 vendor={vendor} {missing}", "fault 0 call=procs error=no_permission")
    answer = read(vendor)
    (reading,) = answer.readings
    assert set(reading.values.values()) == {None}
    assert (reading.by_pid, reading.gpu.total_bytes, answer.problems) == (None, None, [])
    assert reading.gpu.unified == (vendor == "nvidia")


@pytest.mark.parametrize("vendor", ["nvidia", "amd"])
def test_names_that_are_not_utf_8_cost_no_reading(drivers, vendor):
    drivers(f'gpu 0 vendor={vendor} name="Caf\udce9" used=1G', 'proc 0 pid=7 mem=1G name="\udcff"')
    (reading,) = read(vendor).readings
    assert (reading.values[metrics.GPU_USED], reading.by_pid) == (GIB, {7: GIB})
    assert reading.gpu.name in ("Caf\ufffd", "AMD GPU")


def test_an_old_nvidia_driver_is_read_through_its_older_calls(drivers):
    newer = (
        *("nvmlDeviceGetMemoryInfo_v2", "nvmlDeviceGetComputeRunningProcesses_v3"),
        *("nvmlDeviceGetTemperatureV", "nvmlDeviceGetCurrentClocksEventReasons"),
    )
    faults = [f"fault 0 call={name} error=function_not_found" for name in newer]
    drivers("gpu 0 used=1G reserved=1G temp=50 throttle=8", "proc 0 pid=7 mem=1G", *faults)
    (reading,) = read("nvidia").readings
    figures = [reading.values[m] for m in ("gpu_used_bytes", "gpu_temperature_c", "gpu_throttle")]
    assert (figures, reading.by_pid) == ([2 * GIB, 50, 8], {7: GIB})


def test_an_amd_card_with_no_edge_sensor_gives_its_hotspot(drivers):
    drivers("gpu 0 vendor=amd temp=na hotspot=77")
    assert read("amd").readings[0].values[metrics.GPU_TEMPERATURE] == 77


def test_a_gpu_that_is_not_ours_to_read_hides_no_other(drivers):
    drivers("gpu 0", "gpu 1 uuid=GPU-n", "fault 0 error=no_permission")
    answer = read("nvidia")
    assert ([each.gpu.uuid for each in answer.readings], answer.problems) == (["GPU-n"], [])


def test_mig_slices_are_gpus_and_a_process_counts_once(drivers, waiting, monkeypatch):
    cards = ["gpu 0 mig=1 uuid=GPU-p", "fault 0 call=memory error=no_permission"]
    cards += [f"gpu {n} parent=0 uuid=MIG-{n} total=10G used={n}G" for n in (1, 2)]
    drivers(*cards)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-2")
    run, pid = waiting()
    drivers(*cards, f"proc 2 pid={pid} mem=2G")
    state = run.until(lambda state: state.processes.workers[1].gpu_bytes)
    assert state.processes.workers[1].gpu_bytes == 2 * GIB
    assert used(state) == {"GPU-p": None, "MIG-1": GIB, "MIG-2": 2 * GIB}
    assert [(state.gpus.label(uuid), gpu.visible) for uuid, gpu in state.gpus.cards.items()] == [
        ("GPU 0", True),
        ("GPU 0.0", False),
        ("GPU 0.1", True),
    ]
    assert not state.findings and not state.gpus.cards["GPU-p"].unified


def test_with_no_figure_for_a_process_its_memory_is_unknown(drivers, waiting):
    drivers(NVIDIA)
    run, pid = waiting()
    run.until(lambda state: state.gpus.latest.get("GPU-n", {}).get(metrics.GPU_JOB) == 0)
    drivers(NVIDIA, f"proc 0 pid={pid} mem=na")
    state = run.until(lambda state: state.gpus.found.note)
    assert (state.gpus.latest["GPU-n"][metrics.GPU_JOB], state.processes.workers[1].gpu_bytes) == (
        None,
        None,
    )
    assert used(state) == {"GPU-n": GIB}


def test_in_a_container_the_host_s_pids_are_not_taken_for_ours(tmp_path, drivers):
    unshare = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]
    if subprocess.run([*unshare, "true"], capture_output=True, check=False).returncode:
        pytest.skip("this user cannot make a PID namespace")
    drivers(NVIDIA)
    spec = grid_spec(tmp_path, 1, "wait_at('gate')")
    options = ["--workers=1", "--interval=0.1", "--out=run"]
    with subprocess.Popen([*unshare, *GPUMON, "tune", spec, *options]) as container:
        try:
            pid = reached(tmp_path, "gate")
            drivers(NVIDIA, f"proc 0 pid={pid} mem=1G", "proc 0 pid=4000000 mem=2G")
            state = Run("run").until(lambda state: state.gpus.found and state.gpus.found.note)
            assert "container" in state.gpus.found.note
            assert (
                state.gpus.latest["GPU-n"][metrics.GPU_JOB]
                is state.processes.workers[1].gpu_bytes
                is None
            )
        finally:
            (tmp_path / "gate").touch()
    assert container.returncode == 0


def test_with_no_driver_there_are_no_gpus_and_no_sampler(drivers, waiting):
    run, _ = waiting()
    state = run.until(lambda state: state.gpus.found)
    assert (state.gpus.found.gpus, state.gpus.found.problem, state.findings) == ([], None, {})
    run.until(
        lambda state: all("sampler" not in each.name for each in state.processes.alive.values())
    )


def test_each_fault_is_a_finding_and_a_gap_and_readings_return(drivers, waiting):
    cards = (NVIDIA, AMD, "gpu 2 uuid=GPU-m used=3G")
    healthy = {"GPU-n": GIB, "GPU-m": 3 * GIB, "a": 2 * GIB}
    drivers(*cards)
    run, _ = waiting()
    for lines, vendor, gaps in (
        ((*cards, "fault 0 call=memory hang=600"), "NVIDIA GPU 0", ["GPU-n"]),
        ((*cards, "fault 0 error=lost"), "NVIDIA GPU 0", ["GPU-n"]),
        ((*cards, "fault nvidia error=version_mismatch"), "NVIDIA", ["GPU-n", "GPU-m"]),
        ((NVIDIA, cards[2]), "AMD GPU 0", ["a"]),
    ):
        run.until(lambda state: used(state) == healthy and not any(sensors(state).values()))
        drivers(*lines)
        expected = healthy | dict.fromkeys(gaps)
        run.until(lambda s, want=(expected, vendor): used(s) == want[0] and sensors(s).get(want[1]))
        drivers(*cards)
    run.until(lambda state: used(state) == healthy and not any(sensors(state).values()))
    assert len(run.notices("sensor")) == 3


def test_a_card_that_hangs_as_it_is_opened_hides_no_other_and_joins_later(drivers, waiting):
    cards = (NVIDIA, "gpu 2 uuid=GPU-m used=3G")
    drivers(*cards, "fault 0 hang=600")
    run, _ = waiting()
    run.until(lambda state: used(state) == {"GPU-m": 3 * GIB})
    drivers(*cards)
    run.until(lambda state: used(state) == {"GPU-m": 3 * GIB, "GPU-n": GIB})


def test_a_driver_that_hangs_at_the_start_holds_nothing_else_up(drivers, waiting):
    drivers(NVIDIA, AMD, "fault nvidia call=init hang=600")
    run, _ = waiting()
    state = run.until(lambda state: sensors(state).get("NVIDIA"))
    assert used(state) == {"a": 2 * GIB}
    host = [each.time_s for each in run.events(Sample) if each.values.get(metrics.RSS)]
    assert (
        len([each for each in host if each < state.findings["sensor", "NVIDIA"].first_alert_s]) > 5
    )
    drivers(NVIDIA, AMD)
    run.until(lambda state: used(state).get("GPU-n") == GIB and not sensors(state)["NVIDIA"])


def test_a_mismatched_driver_is_named_and_used_once_it_is_mended(drivers, waiting):
    drivers(NVIDIA, "fault nvidia call=init error=version_mismatch")
    run, _ = waiting()
    (finding,) = wait_for(lambda: run.report()["findings"])
    assert (finding["kind"], finding["active"]) == ("sensor", True)
    assert "different versions" in finding["message"]
    drivers(NVIDIA)
    run.until(lambda state: used(state) == {"GPU-n": GIB})


def test_a_sampler_that_segfaults_is_replaced(drivers, waiting):
    drivers(NVIDIA)
    run, _ = waiting()
    run.until(lambda state: used(state) == {"GPU-n": GIB})
    (sampler,) = [each for each in run.backend.children() if "nvidia" in each.cmdline()]
    sampler.send_signal(signal.SIGSEGV)
    state = run.until(lambda state: sensors(state) == {"NVIDIA": False})
    assert "crashed" in in_words(state.findings["sensor", "NVIDIA"].found).message
    assert any(value != value for value in state.curves.of(metrics.GPU_USED)["GPU-n"].values)
    assert used(state) == {"GPU-n": GIB}


def amd_calls(log):
    """Each is a PID, a thread, a symbol, and whether the library's mutex is shared."""
    return [line.split() for line in log.read_text().splitlines()]


@pytest.fixture
def amd_log(tmp_path, monkeypatch):
    monkeypatch.setenv("STANDIN_AMDSMI_LOG", str(tmp_path / "amd.log"))
    monkeypatch.delenv("RSMI_MUTEX_THREAD_ONLY", raising=False)
    return tmp_path / "amd.log"


def test_eight_amd_cards_are_read_from_one_thread_that_never_sleeps(drivers, amd_log):
    cards = [f"gpu {n} vendor=amd used={n}G throttle={n % 2 * 32}" for n in range(8)]
    drivers(*cards, "fault 0 call=memory hang=0.1")  # a slow card is what would call for threads
    figures = [
        (r.values[metrics.GPU_USED], r.values[metrics.GPU_THROTTLE]) for r in read("amd").readings
    ]
    assert figures == [(n * GIB, n % 2 * metrics.HEAT) for n in range(8)]
    _, threads, symbols, mutexes = map(set, zip(*amd_calls(amd_log), strict=True))
    assert (len(threads), mutexes) == (1, {"private"})
    assert "amdsmi_init" in symbols and "amdsmi_get_violation_status" not in symbols


def test_a_hung_amd_call_is_a_gap_and_a_finding_and_its_sampler_is_replaced(
    drivers, waiting, amd_log
):
    drivers(NVIDIA, AMD)
    run, worker = waiting()
    run.until(lambda state: used(state) == {"GPU-n": GIB, "a": 2 * GIB})
    drivers(NVIDIA, AMD, "fault 1 call=memory hang=600")
    run.until(lambda state: used(state) == {"GPU-n": GIB, "a": None} and sensors(state).get("AMD"))
    drivers(NVIDIA, AMD)
    run.until(lambda state: used(state)["a"] == 2 * GIB and sensors(state) == {"AMD": False})
    callers = {(pid, thread, mutex) for pid, thread, _, mutex in amd_calls(amd_log)}
    assert len(callers) == len({pid for pid, _, mutex in callers if mutex == "private"}) >= 2
    assert b"RSMI_MUTEX" not in Path(f"/proc/{worker}/environ").read_bytes()


@pytest.mark.parametrize(
    ("card", "bits"),
    [
        ("throttle=4", 0),
        ("throttle=36", metrics.HEAT),
        ("throttle=64", metrics.HARDWARE_HEAT),
        ("throttle=0 counters=0", 0),
        ("throttle=4 counters=0", None),
    ],
)
def test_amd_s_power_limit_is_no_slowdown(drivers, card, bits):
    drivers(f"gpu 0 vendor=amd {card}")
    assert read("amd").readings[0].values[metrics.GPU_THROTTLE] == bits


def memory_of(answer):
    (reading,) = answer.readings
    return reading.values[metrics.GPU_USED] / MIB, reading.gpu.total_bytes / MIB


@pytest.mark.parametrize(
    ("vram_mib", "table_format", "is_apu"),
    [(512, 1, True), (65536, 3, True), (4096, 2, True), (2048, 1, False), (16384, 1, False)],
)
@pytest.mark.parametrize("path", ["amdsmi", "sysfs", "both"])
def test_gtt_counts_on_an_apu_alone(request, drivers, path, vram_mib, table_format, is_apu):
    if path != "amdsmi":
        request.getfixturevalue("sysfs")(
            mem_info_vram_total=vram_mib * MIB,
            mem_info_vram_used=300 * MIB,
            mem_info_gtt_total=120_000 * MIB,
            mem_info_gtt_used=9000 * MIB,
            gpu_metrics=f"\x78\x00{table_format:c}\x01",
        )
    if path != "sysfs":
        sizes = f"total={vram_mib}M used=300M gtt_total=120000M gtt_used=9000M"
        drivers(
            f"gpu 0 vendor=amd bus=0000:c1:00.0 {sizes} table_format={table_format}",
            "proc 0 pid=7 mem=8100M vram_mem=100M gtt_mem=8000M",
            "proc 0 pid=8 mem=50M vram_mem=0 gtt_mem=50M",
        )
    answer = read("amd")
    assert memory_of(answer) == ((9300, vram_mib + 120_000) if is_apu else (300, vram_mib))
    if path != "sysfs":
        held = {7: 8100 * MIB, 8: 50 * MIB} if is_apu else {7: 100 * MIB, 8: None}
        assert answer.readings[0].by_pid == held


@pytest.mark.parametrize("through_amdsmi", [False, True])
def test_an_apu_with_no_vram_counts_its_gtt_once(sysfs, drivers, tmp_path, through_amdsmi):
    sysfs(
        mem_info_vram_total=None,
        mem_info_vram_used=None,
        mem_info_gtt_total=512 * GIB,
        mem_info_gtt_used=9 * GIB,
    )
    (bank := tmp_path / "sys/class/kfd/kfd/topology/nodes/1/mem_banks/0").mkdir(parents=True)
    (bank / "properties").write_text(f"heap_type 1\nsize_in_bytes {128 * GIB}\n")
    if through_amdsmi:
        drivers("gpu 0 vendor=amd bus=0000:c1:00.0 total=128G used=9G gtt_total=512G gtt_used=9G")
    assert memory_of(read("amd")) == (9 * 1024, 128 * 1024)


@pytest.mark.parametrize(("second_voltage", "held_gib"), [("vddnb", [2, 5]), (None, [2])])
def test_sysfs_gives_a_process_s_gtt_on_an_apu(
    sysfs, tmp_path, monkeypatch, second_voltage, held_gib
):
    sysfs(mem_info_gtt_total=8 * GIB, **{"hwmon/hwmon3/in1_label": second_voltage})
    monkeypatch.setattr(amd_sysfs, "_PROC", tmp_path / "proc")
    (folder := tmp_path / "proc/8/fdinfo").mkdir(parents=True)
    sizes = "drm-memory-vram:\t1048576 KiB\n"
    sizes += "drm-memory-gtt: \t4194304 KiB\ndrm-resident-gtt:\t4096 MiB\n"
    for descriptor, bus, client in ((3, "c1", 1), (4, "c1", 1), (5, "03", 2)):
        about = f"drm-client-id:\t{client}\ndrm-pdev:\t0000:{bus}:00.0\n"
        (folder / str(descriptor)).write_text(about + sizes)
    (card,) = amd_sysfs.open_cards()
    assert card.processes() == {pid: gib * GIB for pid, gib in enumerate(held_gib, 7)}


@pytest.fixture
def sysfs(tmp_path, drivers):
    """A discrete card. Call it to replace files of the card's, or with None to remove them."""
    card, node = "devices/0000:c1:00.0", "class/kfd/kfd/topology/nodes"
    files = {
        f"{card}/vendor": "0x1002",
        f"{card}/unique_id": "abc123",
        f"{card}/product_name": "Caf\udce9",
        f"{card}/mem_info_vram_total": 16 * GIB,
        f"{card}/mem_info_vram_used": 3 * GIB,
        f"{card}/gpu_busy_percent": 40,
        f"{card}/hwmon/hwmon3/temp2_input": 61000,
        f"{card}/hwmon/hwmon3/power1_average": 250_000_000,
        f"{card}/hwmon/hwmon3/freq1_input": 1_700_000_000,
        "devices/0000:00:02.0/vendor": "0x8086",
        f"{node}/0/gpu_id": 0,
        f"{node}/0/properties": "location_id 0\ndomain 0",
        f"{node}/1/gpu_id": 555,
        f"{node}/1/properties": f"simd_count 4\nlocation_id {0xC100}\ndomain 0",
        "class/kfd/kfd/proc/7/vram_555": 2 * GIB,
        "class/kfd/kfd/proc/8/vram_555": 0,
    }
    for name, content in files.items():
        (path := tmp_path / "sys" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{content}\n", errors="surrogateescape")
    for name, device in (("card0", "0000:00:02.0"), ("card1", "0000:c1:00.0")):
        (tmp_path / "sys/class/drm" / name).mkdir(parents=True)
        (tmp_path / "sys/class/drm" / name / "device").symlink_to(tmp_path / "sys/devices" / device)

    def change(**contents):
        for name, content in contents.items():
            (path := tmp_path / "sys" / card / name).unlink(missing_ok=True)
            if content is not None:
                path.write_text(f"{content}\n")

    return change


@pytest.mark.parametrize("why", ["not installed", "does not match"])
def test_amd_falls_back_to_sysfs(sysfs, drivers, monkeypatch, why):
    drivers(AMD)
    if why == "not installed":
        monkeypatch.delenv("LD_LIBRARY_PATH")
        monkeypatch.delenv("ROCM_HOME")
        if Path("/opt/rocm").exists():
            pytest.skip("this machine has ROCm")
    else:
        monkeypatch.setenv("STANDIN_AMDSMI_MAJOR", "24")
    answer = read("amd")
    (reading,) = answer.readings
    assert why in answer.note and not answer.problems
    assert (reading.gpu.uuid, reading.gpu.total_bytes) == ("GPU-0000000000abc123", 16 * GIB)
    assert list(reading.values.values()) == [3 * GIB, 40, 61, 250, 1700, None]
    assert reading.by_pid == {7: 2 * GIB}


def test_mismatched_amd_bindings_with_no_sysfs_are_a_problem(drivers, monkeypatch):
    drivers(AMD)
    monkeypatch.setenv("STANDIN_AMDSMI_MAJOR", "24")
    answer = read("amd")
    assert not answer.readings and "does not match" in answer.problem


def test_amd_records_with_pid_0_are_not_believed(drivers):
    drivers(AMD, "proc 1 pid=0 mem=1G")
    assert read("amd").readings[0].by_pid is None
