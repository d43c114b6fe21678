# For deploy/rayjob.yaml. From the checkout: docker build -f deploy/Dockerfile -t IMAGE .
# PyTorch's wheels bring CUDA. The full base image has the compiler that Triton needs, and wget for KubeRay's probes.
FROM python:3.14
COPY . /opt/arcray
RUN pip install --no-cache-dir --constraint /opt/arcray/constraints.txt /opt/arcray && useradd --create-home ray
ENV NO_ALBUMENTATIONS_UPDATE=1 HF_HUB_DISABLE_PROGRESS_BARS=1 RAY_USAGE_STATS_ENABLED=0
USER ray
WORKDIR /home/ray
