# vllm-ascend's image with this package in it. NOT YET RUN: this image has never been built, or served from.
#
#   docker build -t vllm-ascend-k3:a3 .
#
# The build needs no NPU. The base image sets SOC_VERSION, which names the chip to compile for.
# Its tags end in -a3, -a5, -a3-openeuler or -a5-openeuler: choose with --build-arg BASE_IMAGE=...
ARG BASE_IMAGE=quay.io/ascend/vllm-ascend:v0.35.0rc1-a3
FROM ${BASE_IMAGE}

SHELL ["/bin/bash", "-c"]

# The base image has no router and no nginx. Its entry point sets up CANN, so it must stay.
RUN if type apt-get; then \
        apt-get update && apt-get install -y --no-install-recommends curl hostname nginx \
        && rm -rf /var/lib/apt/lists/*; \
    else \
        yum install -y curl hostname nginx && yum clean all; \
    fi \
    && python3 -m pip install --no-cache-dir 'vllm-router>=0.1.17' mooncake-transfer-engine-npu

# All that the output of `recipe render` runs.
RUN type bash curl hostname mooncake_master nginx python3 sleep vllm vllm-router

# The base image sets this in ~/.bashrc, which only an interactive shell reads. That file also preloads jemalloc,
# which K3 does not support.
ENV LD_LIBRARY_PATH=${LD_LIBRARY_PATH}:/usr/local/lib

COPY . /opt/vllm-ascend-k3

# pip succeeds even where it finds no CANN to build with, so the image checks that it has the operators.
RUN source /usr/local/Ascend/ascend-toolkit/set_env.sh \
    && python3 -m pip install --verbose --no-cache-dir /opt/vllm-ascend-k3 \
    && rm -rf /opt/vllm-ascend-k3/build \
    && python3 -c 'from vllm_ascend_k3 import npu_package as p; assert p.LIBRARY.exists(), "no operator is built"'
