# From the project's root:  docker build --file deploy/Dockerfile --tag spillway:0.1.0 .
# To add plug-ins of your own, start FROM that image and copy them to /usr/lib/spillway/.
ARG CUDA=13.0.1
FROM nvidia/cuda:${CUDA}-devel-ubuntu22.04 AS cuda-toolkit
FROM nvidia/cuda:${CUDA}-runtime-ubuntu22.04 AS cuda-libraries

FROM debian:12 AS packages
COPY --from=cuda-toolkit /usr/local/cuda-13.0 /usr/local/cuda
COPY --from=cuda-toolkit /usr/include/nccl*.h /usr/local/cuda/include/
COPY --from=cuda-toolkit /usr/lib/*/libnccl.so* /usr/local/cuda/lib64/
ENV PATH=/usr/local/cuda/bin:$PATH
WORKDIR /source
COPY . .
RUN ./dev package

FROM debian:12-slim
COPY --from=cuda-libraries /usr/local/cuda-13.0/lib64/libcudart.so.13 /usr/local/cuda-13.0/lib64/libcublasLt.so.13 /usr/local/lib/
COPY --from=cuda-libraries /usr/lib/*/libnccl.so.2 /usr/local/lib/
COPY --from=packages /source/build/packages/*.deb /tmp/
RUN apt-get update \
    && apt-get install -y --no-install-recommends /tmp/*.deb ibverbs-providers lomiri-wallpapers-16.04 \
    && ldconfig && rm -rf /tmp/*.deb /var/lib/apt/lists/*
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
WORKDIR /runs
CMD ["spillway", "doctor"]
