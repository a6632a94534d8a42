"""CPU kernels that replace the graph's two ONNX functions inside an onnxruntime session.

    source/ --Numba, in a child process--> object code --cache--> machine_code
    signatures --> registration --> SessionOptions

`signatures` and `terms` are shared with the graph builder. Only `source/` imports Numba.
"""
