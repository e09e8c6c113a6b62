# From the repository's root: docker build -f launch/Dockerfile -t IMAGE . && docker push IMAGE
FROM python:3.12-slim
RUN apt-get update && apt-get install -y --no-install-recommends bubblewrap && rm -rf /var/lib/apt/lists/*
COPY setup.py pyproject.toml README.md /source/
COPY hintrl /source/hintrl
COPY configs /source/configs
ARG REQUIREMENTS=""
RUN pip install --no-cache-dir "/source[tpu,gcs,datasets,report,tensorboard,wandb,swanlab]" $REQUIREMENTS
ENV HINTRL_COORDINATOR=auto
WORKDIR /app
