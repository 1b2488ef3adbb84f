# From the clone's root: docker build --platform=linux/amd64 -f launch/Dockerfile --build-arg EXTRA=tpu -t IMAGE .
FROM python:3.12

# tpu or cuda, or with Weights & Biases as in tpu,wandb. The cuda extra brings CUDA 13 as wheels, so a node supplies only the driver.
ARG EXTRA=tpu
WORKDIR /k3jax

# The dependencies alone, so that a change of code or config rebuilds and uploads only the last, small layer.
COPY pyproject.toml setup.cfg constraints.txt ./
RUN touch README.md && pip install --no-cache-dir -c constraints.txt ".[$EXTRA]"

# GKE mounts the driver's libraries here.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
ENV PYTHONPATH=/k3jax PYTHONUNBUFFERED=1
COPY . .
CMD ["python", "-m", "k3jax.train", "--help"]
