FROM python:3.14-slim

# `cpu` holds no CUDA libraries. For NVIDIA GPUs, pass --build-arg TORCH=cuda: PyPI's build brings its own.
# Triton needs a C compiler at run time, to fuse the decoder blocks.
ARG TORCH=cpu
# Debian removes superseded package versions, so a pinned one would soon fail to install.
# hadolint ignore=DL3008
RUN case "$TORCH" in \
        cpu) pip install --no-cache-dir torch==2.16.0 --index-url https://download.pytorch.org/whl/cpu ;; \
        cuda) pip install --no-cache-dir torch==2.16.0 \
            && apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev \
            && rm -rf /var/lib/apt/lists ;; \
        *) echo "TORCH must be cpu or cuda" >&2 && exit 1 ;; \
    esac
RUN --mount=type=bind,target=/source pip install --no-cache-dir "/source[tables]"

RUN useradd --create-home --uid 1000 foreknow && install -d -o foreknow /models
# By number, so that Kubernetes can tell that it isn't root.
USER 1000
# Every interface of the container, so it starts only with FOREKNOW_API_KEY or FOREKNOW_WITHOUT_KEY.
ENV HF_HOME=/models FOREKNOW_HOST=0.0.0.0 FOREKNOW_PORT=8000
VOLUME /models
EXPOSE 8000

# The first start downloads the model.
HEALTHCHECK --start-period=15m \
    CMD ["python", "-c", "import os, urllib.request; urllib.request.urlopen(f'http://127.0.0.1:{os.environ[\"FOREKNOW_PORT\"]}/health')"]
ENTRYPOINT ["foreknow"]
CMD ["serve"]
