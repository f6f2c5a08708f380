#!/usr/bin/env bash
# Runs a sweep on a private one-node SLURM on loopback, interrupts two of its jobs, and compares the weights with
# a local sweep's. Needs root, nadirlab on PATH, and Debian's slurm-wlm and munge. Takes about three minutes.
set -euo pipefail
work_directory=$(mktemp -d)
cd "$work_directory"
chmod 755 .
export SLURM_CONF=$work_directory/slurm.conf OMP_NUM_THREADS=1
trap 'scancel --me || true; kill $(jobs -p) || true; wait; echo "Logs are in $work_directory"' EXIT

mkdir state spool
cat > slurm.conf <<CONF
ClusterName=check
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort=16817
SlurmdPort=16818
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket=$work_directory/munge.socket,cred_expire=10
StateSaveLocation=$work_directory/state
SlurmdSpoolDir=$work_directory/spool
SlurmctldPidFile=$work_directory/slurmctld.pid
SlurmdPidFile=$work_directory/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2,batch_sched_delay=1
KillWait=5
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2 RealMemory=8000
PartitionName=only Nodes=localhost Default=YES State=UP
CONF
mungekey --create --keyfile munge.key
munged --foreground --force --key-file munge.key --socket "$work_directory/munge.socket" --pid-file munge.pid \
  --seed-file munge.seed 2> munge.log &
until [ -S munge.socket ]; do sleep 0.2; done
slurmctld -D 2> slurmctld.log &
slurmd -D -N localhost 2> slurmd.log &
timeout 60 bash -c 'until sinfo --noheader --format %T 2> /dev/null | grep -qx idle; do sleep 1; done'

sweep=(-m imgsz=128 epochs=6 neck=none,se,adaptive figures=false)
nadirlab train "${sweep[@]}" results_dir=cluster hydra/launcher=slurm hydra.launcher.cpus_per_task=1 \
  hydra.launcher.mem_gb=3 hydra.launcher.gpus_per_node=null &
submitter_pid=$!

# Prints the id of the job with array index $1.
wait_for_second_epoch() {
  timeout 120 bash -c "until grep -qs 'epoch 2/' cluster/.hydra/.submitit/*_$1/*.out; do sleep 0.2; done"
  basename cluster/.hydra/.submitit/*_"$1"
}
scontrol requeue "$(wait_for_second_epoch 0)"        # as preemption does
scancel --signal USR2 "$(wait_for_second_epoch 1)"   # as the time limit's warning does
wait $submitter_pid
grep -c "resumed after epoch" cluster/.hydra/.submitit/*_[01]/*.out | tee /dev/stderr | grep -c ':1$' | grep -qx 2

nadirlab speed cluster/demo
nadirlab train "${sweep[@]}" results_dir=local > local.log
python - <<'PYTHON'
from pathlib import Path

import torch

paths = list(Path("local").glob("demo/runs/*/model.ckpt"))
assert len(paths) == 3
for path in paths:
    expected_weights = torch.load(path)["state_dict"]
    cluster_weights = torch.load(Path("cluster", *path.parts[1:]))["state_dict"]
    torch.testing.assert_close(cluster_weights, expected_weights, atol=0, rtol=0)
print("Both interrupted jobs were resumed, and all weights equal the local sweep's.")
PYTHON
