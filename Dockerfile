# CPU:  docker build -t drover .
# CUDA: docker build -t drover:cuda --build-arg VARIANT=server-cuda .
ARG VARIANT=server
ARG LLAMA_BUILD=b11960
# Ubuntu 24.04 with no Python. The engine and its libraries are in /app.
FROM ghcr.io/ggml-org/llama.cpp:${VARIANT}-${LLAMA_BUILD}

# KubeRay's probes need bash and wget. Ubuntu keeps only a package's newest version, so no pins.
# hadolint ignore=DL3008
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        bash ca-certificates python3 python3-venv wget \
    && rm -rf /var/lib/apt/lists/* \
    && install -d -o 1000 -g 1000 /data /home/drover

# pip compiles bytecode as it installs, which halves the time that a worker takes to start.
WORKDIR /opt/drover
COPY requirements/serve.txt requirements/
RUN python3 -m venv venv \
    && venv/bin/pip install --no-cache-dir -r requirements/serve.txt

# Comma-separated: remote, runpod, data.
ARG EXTRAS=""
COPY requirements/dev.txt requirements/
COPY pyproject.toml README.md LICENSE ./
COPY serve_app serve_app
COPY configs configs
# Links, because KubeRay may start Ray from a login shell, which can reset PATH.
RUN venv/bin/pip install --no-cache-dir -c requirements/dev.txt ".${EXTRAS:+[$EXTRAS]}" \
    && rm -r serve_app \
    && ln -s /opt/drover/venv/bin/drover /opt/drover/venv/bin/ray /opt/drover/venv/bin/serve \
        /app/llama-server /usr/local/bin/

# Both caches follow XDG_CACHE_HOME. The base image opens llama-server to every interface.
ENV HOME=/home/drover \
    XDG_CACHE_HOME=/data \
    PATH=/opt/drover/venv/bin:${PATH} \
    LLAMA_ARG_HOST=127.0.0.1 \
    RAY_USAGE_STATS_ENABLED=0 \
    PYTHONUNBUFFERED=1
USER 1000:1000
VOLUME /data
EXPOSE 8000 7860

# The first start may download a large model. A Space listens on 7860.
HEALTHCHECK --interval=15s --timeout=12s --start-period=30m \
    CMD ["bash", "-c", "for p in ${PORT:-8000 7860}; do wget -q --no-proxy -t 1 -T 5 -O /dev/null http://127.0.0.1:$p/ready && exit 0; done; exit 1"]
ENTRYPOINT ["drover", "serve"]
