import os

# The models are tiny, and test workers would only fight over cores. Set before torch loads, and for subprocesses.
os.environ.setdefault("OMP_NUM_THREADS", "1")
