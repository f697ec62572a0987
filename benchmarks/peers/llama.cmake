# Included in llama.cpp's build by `make bench`. llama-cpp-python forces the tools' support library on,
# which is slow to compile and which the benchmark never loads.
set(LLAMA_BUILD_COMMON OFF)
