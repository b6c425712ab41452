import pickle
import subprocess
import sys

import numpy as np
import pytest

import tegula.tile as ct
from tegula.compiler.dtypes import as_dtype

WITHOUT_E5M3 = """
import ml_dtypes
vars(ml_dtypes).pop("float8_e5m3fnu", None)
import tegula.tile as ct

def convert(dtype: ct.Constant):
    ct.astype(1.0, dtype)

ct.kernel(convert).specialize(ct.float8_e5m2)
print("compiled")
ct.kernel(convert).specialize(ct.float8_e5m3fnu)
"""


@pytest.mark.parametrize("spelling", [np.float32, np.dtype("<f4"), float, "float32", "torch.float32"])
def test_a_dtype_has_many_spellings(spelling):
    assert as_dtype(spelling) is ct.float32


def test_a_dtype_keeps_its_identity_through_pickling():
    assert pickle.loads(pickle.dumps(ct.tfloat32)) is ct.tfloat32


def test_an_older_ml_dtypes_loses_only_the_dtype_that_it_lacks(tmp_path):
    (script := tmp_path / "script.py").write_text(WITHOUT_E5M3)
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.stdout == "compiled\n"
    assert "TileUnsupportedFeatureError: float8_e5m3fnu needs ml_dtypes 0.7" in done.stderr
