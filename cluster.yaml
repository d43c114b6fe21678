# An AWS cluster whose workers scale from zero. docs/clusters.md has the steps; set the lines marked CHANGE.
cluster_name: arcray  # deploy/aws-roles.yaml lets the head end only nodes of this name
auth_mode: token
max_workers: 24
upscaling_speed: 100
idle_timeout_minutes: 10  # longer than the pauses between a job's steps

provider:
  type: aws
  region: us-west-2  # CHANGE to the bucket's
  availability_zone: us-west-2a  # CHANGE; only one, since pixels that cross zones are paid for
  cache_stopped_nodes: false
  # Ray's own security group lets in SSH, and the nodes to each other. No Ray port is open.

auth:
  ssh_user: ubuntu

# Nodes get the dependencies only. Each job brings arcray itself, so new code needs no new nodes.
file_mounts:
  ~/arcray/pyproject.toml: ./pyproject.toml
  ~/arcray/constraints.txt: ./constraints.txt
  ~/arcray/spot_notice.py: ./deploy/spot_notice.py

setup_commands:
  # Triton needs gcc and Python's headers. uv brings the Python that arcray needs, with its headers.
  - &system >-
    sudo apt-get update &&
    sudo apt-get -o DPkg::Lock::Timeout=600 install -y gcc python3-venv
  - &python >-
    python3 -m venv ~/arcray/uv && ~/arcray/uv/bin/pip install uv &&
    ~/arcray/uv/bin/uv venv --allow-existing --python 3.14 ~/arcray/env &&
    ln -sf ~/arcray/uv/bin/uv ~/arcray/env/bin/uv
  - &path grep -q arcray/env ~/.bashrc || echo 'source ~/arcray/env/bin/activate' >> ~/.bashrc
  - &packages uv pip install --constraint ~/arcray/constraints.txt --requirement ~/arcray/pyproject.toml boto3
head_setup_commands: []
worker_setup_commands: []

head_node_type: head
available_node_types:
  # On demand, since the cluster ends with it. It runs drivers only, and they hold the manifest and the model.
  head:
    resources: {CPU: 0}
    max_workers: 0
    node_config:
      <<: &machine
        ImageId: ami-00000000000000000  # CHANGE to the region's Deep Learning Base AMI for Ubuntu 24.04
        MetadataOptions: {HttpTokens: required}
        BlockDeviceMappings:
          - DeviceName: /dev/sda1
            Ebs: {VolumeSize: 200, VolumeType: gp3, Encrypted: true, DeleteOnTermination: true}
      InstanceType: r7i.xlarge
      IamInstanceProfile: {Name: arcray-head}

  # Spot: Ray Data decodes a lost block again.
  cpu:
    resources: {CPU: 16}
    min_workers: 0
    max_workers: 16
    node_config:
      <<: *machine
      InstanceType: m7a.4xlarge
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Name: arcray-worker}

  # Spot: training goes back to its last checkpoint, and embedding and search keep their finished parts.
  gpu:
    resources: {CPU: 8, GPU: 1}
    min_workers: 0
    max_workers: 8
    node_config:
      <<: *machine
      InstanceType: g6e.2xlarge
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Name: arcray-worker}
    worker_setup_commands:  # these replace setup_commands
      - *system
      - *python
      - *path
      - *packages
      # Both own the module `faiss`, so one must go first.
      - uv pip uninstall faiss-cpu faiss-gpu && uv pip install --constraint ~/arcray/constraints.txt faiss-gpu

head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
  # Passes AWS's two minutes of notice on to Ray, so that training writes a checkpoint first.
  - >-
    RAY_ADDRESS=$RAY_HEAD_IP:6379 nohup setsid --fork python ~/arcray/spot_notice.py http://169.254.169.254
    < /dev/null > ~/arcray/spot_notice.log 2>&1
