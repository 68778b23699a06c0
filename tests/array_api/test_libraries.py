"""SciPy and scikit-learn compute on our tensors through their array API dispatch."""

import pytest
from support import output_of

SCRIPT = """
import numpy as np
import sklearn
from scipy import special, stats
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.preprocessing import MinMaxScaler

import tilewright as tw

sklearn.set_config(array_api_dispatch=True)
data = np.random.default_rng(0).random((12, 4))
x = tw.tensor(data)
tw.Tensor.__array__ = tw.Tensor.__dlpack__ = None  # so that nothing is computed by NumPy instead
for function in special.logsumexp, stats.zscore, rbf_kernel, MinMaxScaler().fit_transform:
    result = function(x)
    np.testing.assert_allclose(result.numpy(), function(data), atol=1e-12, strict=True)
    print(type(result) is tw.Tensor and result.device == x.device)
"""


def test_their_functions_give_our_tensors(real_device):
    pytest.importorskip("sklearn")
    # SciPy reads the variable when it is imported, so this needs a process of its own.
    assert output_of("-c", SCRIPT, SCIPY_ARRAY_API="1").split() == ["True"] * 4
