"""The wheel holds all of the product, and none of the tests."""

import shutil
import zipfile
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder

PRODUCT = ("__init__.py", "__main__.py", "py.typed", "backends", "exir_ext", "frontend")


def test_the_wheel_holds_the_product_and_its_command(tmp_path):
    checkout = tmp_path / "checkout"
    shutil.copytree(".", checkout, ignore=shutil.ignore_patterns("bazel-*", ".*", "src", "__pycache__"))
    (path,) = WheelBuilder(str(checkout)).build(directory=str(tmp_path), versions=["standard"])

    files = [
        file.relative_to(checkout)
        for file in checkout.rglob("*")
        if file.is_file() and file.name != "BUILD.bazel"
    ]
    product = {
        str(Path("ptekit", file)) for file in files if file.parts[0] in PRODUCT and "tests" not in file.parts
    }
    with zipfile.ZipFile(path) as wheel:
        metadata = {
            Path(name).name: wheel.read(name).decode() for name in wheel.namelist() if ".dist-info/" in name
        }
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == product
    assert product >= {
        "ptekit/py.typed",
        "ptekit/backends/vulkan/ops/convolution.py",
        "ptekit/backends/cuda/compiling/include/library.h",
        "ptekit/backends/cuda/simulator/driver.cpp",
    }
    assert "ptekit = ptekit.frontend.cli:main" in metadata["entry_points.txt"]
    assert "timm; extra == 'models'" in metadata["METADATA"]
