"""The Triton kernels. Importing these modules needs triton, which comes with torch for CUDA."""
