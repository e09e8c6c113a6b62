# From the repository's root: docker build -f launch/Dockerfile -t IMAGE . && docker push IMAGE
FROM python:3.12-slim
RUN apt-get update && apt-get install -y --no-install-recommends bubblewrap && rm -rf /var/lib/apt/lists/*
COPY setup.py pyproject.toml README.md /source/
COPY launch/constraints.txt /source/
COPY hintrl /source/hintrl
COPY configs /source/configs
ARG REQUIREMENTS=""
RUN pip install --no-cache-dir --constraint /source/constraints.txt \
    "/source[tpu,gcs,datasets,report,tensorboard,wandb,swanlab]"
# These come second, and without the constraints, so that a version that you ask for wins.
RUN [ -z "$REQUIREMENTS" ] || pip install --no-cache-dir $REQUIREMENTS
ENV HINTRL_COORDINATOR=auto
WORKDIR /app
