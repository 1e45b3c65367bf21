#!/usr/bin/env bash
# one-node.sh slurm|gridengine COMMAND...: run a command beside a throw-away scheduler of one node.
# It needs root and Debian's packages: slurmctld slurmd slurm-client munge, or gridengine-master -exec and -client.
# The daemons live in namespaces of their own, so they see only loopback and end with the command.
set -euo pipefail
if [ $$ -ne 1 ]; then exec unshare --net --uts --pid --fork --mount-proc --kill-child "$0" "$@"; fi
scheduler=$1
shift
ip link set lo up
ip address add 127.0.0.2/8 dev lo # With no address but 127.0.0.1, glibc resolves nothing for Slurm.
hostname localhost
state=$(mktemp -d)
chmod 755 "$state"

if [ "$scheduler" = slurm ]; then
    mungekey --create --keyfile "$state/munge.key"
    munged --force --key-file "$state/munge.key" --socket "$state/munge" --pid-file "$state/munge.pid" \
        --log-file "$state/munge.log" --seed-file "$state/munge.seed"
    export SLURM_CONF=$state/slurm.conf
    cat > "$SLURM_CONF" <<CONF
ClusterName=one
SlurmctldHost=localhost(127.0.0.1)
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthInfo=socket=$state/munge,cred_expire=10
StateSaveLocation=$state/saved
SlurmdSpoolDir=$state/spool
SlurmctldPidFile=$state/slurmctld.pid
SlurmdPidFile=$state/slurmd.pid
SlurmctldLogFile=$state/slurmctld.log
SlurmdLogFile=$state/slurmd.log
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SchedulerParameters=sched_interval=2,batch_sched_delay=0
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs=6 RealMemory=8000
PartitionName=all Nodes=localhost Default=YES State=UP
CONF
    slurmctld
    slurmd
else
    # A private copy of the cell that Debian's package set up.
    for directory in /var/lib/gridengine /var/spool/gridengine; do
        cp -a "$directory" "$state/${directory//\//_}"
        mount --bind "$state/${directory//\//_}" "$directory"
    done
    export SGE_ROOT=/var/lib/gridengine SGE_CELL=default
    echo localhost > "$SGE_ROOT/default/common/act_qmaster"
    mkdir -p /var/run/gridengine
    chown sgeadmin /var/run/gridengine
    sge_qmaster
    qconf -as localhost
    qconf -sconf | sed -E '1d; s/^(min_uid|min_gid) .*/\1 0/' > "$state/global"
    qconf -Mconf "$state/global"
    qconf -ssconf | sed -E 's/^schedule_interval .*/schedule_interval 0:0:2/' > "$state/schedule"
    qconf -Msconf "$state/schedule"
    qconf -sq | sed -E 's/^qname .*/qname all.q/; s/^hostlist .*/hostlist localhost/; s/^slots .*/slots 3/' |
        sed -E 's/^(load_thresholds|pe_list) .*/\1 NONE/' > "$state/queue"
    qconf -Aq "$state/queue"
    sge_execd
fi
"$@"
