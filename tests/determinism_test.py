"""The same model gives the same bytes, in every flow."""

from ptekit.tests.support.processes import python

# The model has two partitions, a CPU operator, state, a dynamic size, and folded and shared weights.
SCRIPT = """
import pathlib, torch
from ptekit.tests.support import flows, models

def forward(m, x):
    y = m.block(x).flatten(2).atan()
    return m.head(y.mean(2) + m.steps.add_(1)).softmax(1), y.amax(1)

nn = torch.nn
block = nn.Sequential(nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.GELU(), nn.Conv2d(6, 6, 7, 1, 3, groups=6))
model = models.seeded(models.Function(forward, block=block, head=nn.Linear(6, 6), steps=torch.zeros(6)))
for flow in flows.FLOWS:
    program = models.export(model, torch.ones(1, 3, 9, 9), dynamic=[{2: 16, 3: 16}])
    pathlib.Path(flow.__name__ + ".pte").write_bytes(flow(program, exact_gelu=True)[0])
"""


def test_bytes_depend_on_neither_directory_nor_hash_seed(tmp_path):
    written = []
    for seed, folder in (("1", tmp_path / "a"), ("2", tmp_path / "another folder")):
        folder.mkdir()
        (folder / "export.py").write_text(SCRIPT)
        result = python("export.py", cwd=folder, PYTHONHASHSEED=seed)
        assert result.returncode == 0, result.stderr
        written.append({path.name: path.read_bytes() for path in folder.glob("*.pte")})
    assert len(written[0]) == 3
    assert written[0] == written[1]
