"""`gin_rt.deep_ep` under DeepEP's own name.

With GIN_DEEP_EP=1, gin_rt_deep_ep.pth puts this package's parent folder first on `sys.path`.
"""

import os

from gin_rt.deep_ep import *
from gin_rt.deep_ep._runtime import is_set

# The .pth file sends any value here that is not plainly off, so that a mistyped one is an error.
is_set("GIN_DEEP_EP")

# Without this, vLLM makes an ElasticBuffer only where NCCL has GPU-initiated networking.
os.environ.setdefault("EP_DISABLE_GIN", "1")
