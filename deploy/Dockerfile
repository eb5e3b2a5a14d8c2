# From the repository's root: docker build -f deploy/Dockerfile -t enfilade .
# No image has been built from this file. docs/tested.md says what was checked.
FROM debian:bookworm-slim

# Triton compiles a small C module at run time, and health probes call wget. Without libibverbs, NCCL falls back on TCP.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates gcc libc6-dev python3-dev python3-venv wget \
        ibverbs-providers libibverbs1 \
    && rm -rf /var/lib/apt/lists/*

# pip's arguments for torch, whose wheels bring CUDA. V100s need the CUDA 12.6 build: add its --index-url.
ARG TORCH="torch==2.13.0"
RUN python3 -m venv /opt/enfilade && /opt/enfilade/bin/pip install --no-cache-dir $TORCH

COPY pyproject.toml README.md LICENSE /src/
COPY enfilade /src/enfilade
COPY kernels /src/kernels
COPY parallel /src/parallel
COPY runtime /src/runtime
COPY launch /src/launch
# The links are for KubeRay, whose login shell resets PATH. Its manifest names this version of Ray.
ARG RAY=2.61.0
RUN /opt/enfilade/bin/pip install --no-cache-dir /src "ray[default]==$RAY" \
    && ln -s /opt/enfilade/bin/launch /opt/enfilade/bin/ray /usr/local/bin/ \
    && rm -rf /src

# Without that YAML file, a Ray head that KubeRay starts would query the cloud's metadata addresses.
RUN useradd --create-home --uid 1000 enfilade \
    && install -d -o enfilade -g enfilade /home/enfilade/.cache \
    && echo '{}' > /home/enfilade/ray_bootstrap_config.yaml
USER 1000
WORKDIR /home/enfilade
# GKE mounts NVIDIA's driver under /usr/local/nvidia.
ENV PATH=/opt/enfilade/bin:$PATH \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    TRITON_CACHE_DIR=/home/enfilade/.cache/triton \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=""

EXPOSE 8000
# For `serve` on another port or with TLS, set the variable. A large model may take an hour to download and load.
ENV ENFILADE_HEALTH_URL=http://127.0.0.1:8000/health
HEALTHCHECK --start-period=1h --interval=10s --timeout=5s \
    CMD wget -q -t 1 -O /dev/null --no-proxy --no-check-certificate "$ENFILADE_HEALTH_URL"
ENTRYPOINT ["launch"]
CMD ["--help"]
