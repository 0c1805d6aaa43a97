#!/usr/bin/env bash
# Runs a command beside a throwaway one-node Slurm: one_node.sh EMPTY_FOLDER COMMAND...
#
# Jobs read Slurm's default folder, whatever SLURM_CONF says, so that folder is covered in a private
# mount namespace. With a private network and private processes too, a Slurm that the machine
# already has is neither changed nor reached, and the daemons end with the command.
set -euo pipefail

if [ $$ != 1 ]; then
    exec unshare --mount --net --uts --pid --fork --kill-child --mount-proc bash "$0" "$@"
fi

trap "exit 130" INT TERM  # process 1 ignores signals that it does not handle
state=$(realpath "$1")
shift
unset "${!SLURM_@}" "${!SBATCH_@}"
hostname localhost
ip link set lo up
# Slurm resolves no IPv4 address, not even 127.0.0.1, unless the host has another one too.
ip address add 127.0.0.2/8 dev lo
mkdir "$state/etc" "$state/controller" "$state/node"
mount --bind "$state/etc" /etc/slurm

# The node claims more than it has, so that the profile's real requests fit.
cat >/etc/slurm/slurm.conf <<CONF
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthInfo=socket=$state/munge.socket
SlurmUser=root
StateSaveLocation=$state/controller
SlurmdSpoolDir=$state/node
SlurmctldPidFile=$state/slurmctld.pid
SlurmdPidFile=$state/slurmd.pid
SlurmctldLogFile=$state/slurmctld.log
SlurmdLogFile=$state/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
MinJobAge=86400
GresTypes=gpu
NodeName=localhost NodeAddr=127.0.0.1 CPUs=16 RealMemory=256000 Gres=gpu:2
PartitionName=all Nodes=localhost Default=YES State=UP
CONF
printf 'Name=gpu File=/dev/%s\n' null zero >/etc/slurm/gres.conf

mungekey --create --keyfile "$state/munge.key"
munged --force --key-file "$state/munge.key" --socket "$state/munge.socket" \
    --pid-file "$state/munged.pid" --log-file "$state/munged.log" --seed-file "$state/munged.seed"
slurmctld
slurmd -N localhost

while [ $SECONDS -lt 60 ]; do
    if [ "$(timeout 10 sinfo --noheader --format %t)" = idle ]; then
        "$@"
        exit
    fi
    sleep 1
done
echo "The node never came up." >&2
tail "$state"/*.log >&2
exit 1
