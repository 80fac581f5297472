"""`gin_rt.deep_ep` under DeepEP's own name.

With GIN_DEEP_EP=1, gin_rt_deep_ep.pth puts this package's parent folder first on `sys.path`.
"""

import os

from gin_rt.deep_ep import *

# Without this, vLLM makes an ElasticBuffer only where NCCL has GPU-initiated networking.
os.environ.setdefault("EP_DISABLE_GIN", "1")
