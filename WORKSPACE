workspace(name = "jax_cudnn_fmha")

load("//bazel:python_environment.bzl", "python_environment")

python_environment(name = "python_environment")
