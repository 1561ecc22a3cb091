import psutil
import pynvml
import pytest

from bus.presence import Device, Driver
from tests.workers.fake_nvml import GB, Card
from workers.machine.devices import Devices, NoGpu
from workers.machine.torch_build import TorchBuild, torch_problem


def seen_by_child(devices, *names):
    return devices.environment(names)["CUDA_VISIBLE_DEVICES"]


def test_a_gpu_is_read_with_its_memory_load_and_driver(nvml):
    nvml.install(Card(used=5 * GB, load=40), driver="550.54.15", cuda=12040)
    devices = Devices()
    gpu = devices.latest["cuda:0"]
    assert (gpu.product, gpu.capability, gpu.load) == ("NVIDIA H100 80GB HBM3", (9, 0), 0.4)
    assert (gpu.total_bytes, gpu.free_bytes, gpu.usable_bytes) == (80 * GB, 75 * GB, 75 * GB)
    assert devices.driver == Driver("550.54.15", (12, 4))
    assert devices.environment(["cuda:0"])["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID"


def test_an_engines_memory_is_not_taken_for_another_programs(nvml):
    nvml.install(Card(used=5 * GB))
    devices = Devices()
    nvml.use(0, 70 * GB)
    devices.read(in_use=["cuda:0"])
    gpu = devices.latest["cuda:0"]
    assert (gpu.free_bytes, gpu.other_bytes) == (10 * GB, 5 * GB)
    devices.read()
    assert devices.latest["cuda:0"].other_bytes == 70 * GB


def test_mig_slices_take_their_cards_place_and_children_get_uuids(nvml):
    nvml.install(Card(slices=(10 * GB, 20 * GB)), Card())
    devices = Devices()
    found = [(each.mig, each.total_bytes // GB, each.load) for each in devices.latest.values()]
    assert found == [(True, 10, None), (True, 20, None), (False, 80, 0)]
    assert seen_by_child(devices, "cuda:1") == "MIG-102"
    assert seen_by_child(devices, "cuda:2") == "GPU-1f00d"


@pytest.mark.parametrize(
    ("visible", "cards"),
    [("2, 0", "2,0"), ("GPU-1f", "1"), ("1,-1,2", "1"), ("1,7,2", "1"), ("0,0,", "0")],
)
def test_cuda_visible_devices_chooses_and_orders_the_gpus(nvml, monkeypatch, visible, cards):
    nvml.install(Card(), Card(), Card())
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    devices = Devices()
    assert seen_by_child(devices, *devices.names) == cards


@pytest.mark.parametrize(("visible", "is_a_slip"), [("", False), ("-1", False), ("GPU-", True)])
def test_with_no_visible_gpu_the_cpu_is_offered(nvml, monkeypatch, visible, is_a_slip):
    nvml.install(Card(), Card())
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    devices = Devices()
    assert (devices.names, bool(devices.problem)) == (("cpu",), is_a_slip)


def test_a_card_with_unified_memory_has_the_machines(nvml):
    nvml.install(Card(name="NVIDIA GB10", total=None))
    gpu = Devices().latest["cuda:0"]
    assert (gpu.unified_memory, gpu.total_bytes) == (True, psutil.virtual_memory().total)


def test_a_lost_card_does_not_hide_the_others(nvml):
    nvml.install(Card(), Card(), Card())
    nvml.write("100.uuid", f"!{pynvml.NVML_ERROR_GPU_IS_LOST}")
    devices = Devices()
    assert seen_by_child(devices, *devices.names) == "GPU-1f00d,GPU-2f00d"
    nvml.write("200.memory", f"!{pynvml.NVML_ERROR_GPU_IS_LOST}")
    devices.read()
    assert [bool(each.problem) for each in devices.latest.values()] == [True, False]


def test_a_broken_driver_is_named_with_the_way_out(nvml):
    nvml.write("driver", f"!{pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH}")
    devices = Devices()
    assert devices.names == ("cpu",)
    assert "reboot" in devices.problem
    with pytest.raises(NoGpu, match=r"reboot.*--device cpu"):
        Devices("cuda")


def test_device_cpu_leaves_the_gpus_alone(nvml):
    nvml.install(Card())
    devices = Devices("cpu")
    assert (devices.names, seen_by_child(devices, "cpu")) == (("cpu",), "")


@pytest.mark.parametrize(
    ("cuda", "driver", "capability", "cause", "ways_out"),
    [
        (13, Driver("580.65", (13, 0)), (7, 5), "", []),
        (12, Driver("525.60", (12, 0)), (7, 0), "", []),
        (
            13,
            Driver("550.54", (12, 4)),
            (9, 0),
            "550.54 is too old",
            ["Update the driver", "cu126"],
        ),
        (13, Driver("470.10", (11, 4)), (8, 0), "580 or later", ["Update the driver"]),
        (13, Driver("580.65", (13, 0)), (7, 0), "capability 7.0, not 7.5", ["cu126"]),
        (None, Driver("550.54", (12, 4)), (9, 0), "CPU build", ["cu126"]),
        (None, Driver("580.65", (13, 0)), (9, 0), "CPU build", ["torch==2.13.0`"]),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_one_line(cuda, driver, capability, cause, ways_out):
    gpu = Device(name="cuda:0", product="card", capability=capability)
    line = torch_problem(TorchBuild("2.13.0", cuda), driver, gpu)
    assert cause in line
    assert line.endswith("--device cpu.") == bool(cause)
    assert [
        way for way in ("Update the driver", "cu126", "torch==2.13.0`") if way in line
    ] == ways_out
