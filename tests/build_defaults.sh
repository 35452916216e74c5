# Sourced by the scripts that build for testing. CMake reads these variables when it begins a build folder.
export CUDAARCHS=${CUDAARCHS:-native}
if command -v ccache >/dev/null; then
  export CMAKE_C_COMPILER_LAUNCHER=${CMAKE_C_COMPILER_LAUNCHER-ccache}
  export CMAKE_CUDA_COMPILER_LAUNCHER=${CMAKE_CUDA_COMPILER_LAUNCHER-ccache}
fi
