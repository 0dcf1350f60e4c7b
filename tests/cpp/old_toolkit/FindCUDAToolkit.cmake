set(CUDAToolkit_VERSION 12.4.131)
set(CUDAToolkit_BIN_DIR /old/bin)
