# An autoscaling cluster on AWS. No cloud has run it. docs/cluster.md says how to use it.
# Before `ray up cluster.yaml`, set the region and each REPLACE-ME.
cluster_name: codemill
auth_mode: token
max_workers: 36
upscaling_speed: 2.0
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  availability_zone: us-west-2a,us-west-2b
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: rayproject/ray:2.61.0-py311-cpu
  container_name: ray
  pull_before_run: true
  run_options:
    - --ulimit nofile=65536:65536
    - --volume /mnt/shared:/mnt/shared

head_node_type: head
available_node_types:
  # The head runs drivers, the autoscaler and Serve's proxy, which `codemill serve` and
  # examples/serve.yaml keep on loopback. With no CPU to offer, it gets no work.
  head:
    max_workers: 0
    resources: {CPU: 0}
    node_config:
      InstanceType: m7i.xlarge
      # Ray's default is Ubuntu 18.04. The sandbox needs Linux 5.13, and torch a recent driver.
      ImageId: &image ami-REPLACE-ME
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3}
  # For prepare. A unit that is lost with its node is done again elsewhere.
  cpu-spot:
    min_workers: 0
    max_workers: 32
    resources: {CPU: 16}
    node_config:
      InstanceType: c7i.4xlarge
      ImageId: *image
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings: *disk
  # For generate and serve: one replica per GPU.
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 4, GPU: 1}
    docker:
      worker_image: rayproject/ray:2.61.0-py311-cu128
    node_config:
      InstanceType: g6.xlarge
      ImageId: *image
      BlockDeviceMappings: *disk

file_mounts:
  ~/codemill: .
rsync_exclude: ["**/.git", "**/.git/**"]
rsync_filter: [.gitignore]

# Inputs and outputs live under /mnt/shared, which every node must see.
initialization_commands:
  - sudo apt-get update -q && sudo apt-get install -qy -o DPkg::Lock::Timeout=300 nfs-common
  - sudo mkdir -p /mnt/shared
  - >-
    mountpoint -q /mnt/shared ||
    sudo mount -t nfs4 -o nfsvers=4.1 fs-REPLACE-ME.efs.us-west-2.amazonaws.com:/ /mnt/shared
  # A new file system is root's, and Ray's image runs as user 1000.
  - sudo chown 1000 /mnt/shared

# Left out, these would install a nightly Ray and open the dashboard to the network. torch is
# installed here because a job's runtime environment has ten minutes at most.
setup_commands:
  - pip install --constraint ~/codemill/constraints.txt ~/codemill
head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --port=6379 --object-manager-port=8076 --dashboard-host=127.0.0.1
    --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076
