import gc
import logging
import os

# The models are tiny, and test workers would only fight over cores. Set before torch loads, and for subprocesses.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# On Intel's AMX units, torch 2.14 gets bfloat16 convolutions of some tiny shapes wrong, with or without our code.
os.environ.setdefault("ONEDNN_MAX_CPU_ISA", "AVX512_CORE_BF16")

# pytest gives every logger a handler. With one on this logger, torch prints each graph that it compiles or exports.
logging.getLogger("torch.__trace").addHandler = lambda handler: None

# Imports leave a million objects that every full collection would walk through.
gc.set_threshold(50_000, 20, 20)


def pytest_collection_finish():
    gc.freeze()
