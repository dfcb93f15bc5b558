package(default_visibility = ["//visibility:public"])

exports_files(["python.sh"])

HEADERS = [
    "cuda/include",
    "cudnn/include",
    "cudnn_frontend/include",
    "jaxlib/include",
]

# Headers only: the extension opens cuDNN, NVRTC and the driver at run time.
cc_library(
    name = "headers",
    hdrs = glob([folder + "/**" for folder in HEADERS]),
    includes = HEADERS,
)

# With the flags that nanobind's own CMake rules give a release build.
cc_library(
    name = "nanobind",
    srcs = ["nanobind/src/nb_combined.cpp"],
    hdrs = glob([
        "nanobind/include/**",
        "python/**",
    ]),
    copts = [
        "-std=gnu++17",
        "-O3",
        "-fvisibility=hidden",
        "-fno-stack-protector",
        "-fno-strict-aliasing",
    ],
    includes = [
        "nanobind/ext/robin_map/include",
        "nanobind/include",
        "python",
    ],
    linkstatic = True,
    local_defines = [
        "NB_BUILD",
        "NB_COMPACT_ASSERTIONS",
    ],
    textual_hdrs = glob([
        "nanobind/ext/**",
        "nanobind/src/*",
    ]),
)
