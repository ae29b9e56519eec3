# shellcheck shell=bash disable=SC2154
# Sourced with $cxi set to a build of the provider: starts a run that lasts as long as the calling
# process, and exports what a job would see.

SIM_CXI_RUN=$("$cxi/keeper" $$)
export SIM_CXI_RUN SIM_CXI_LIBRARY=$cxi/provider/libcxi-fi.so
# Without shm, the engines of this machine meet over the NICs even if they are on one simulated node.
export FI_PROVIDER=cxi,^shm FI_PROVIDER_PATH=$cxi/provider HWLOC_XMLFILE=$cxi/ex235a.xml
export SIM_CXI_SYSFS=$cxi/class
[[ ${LD_PRELOAD-} == *"$cxi/sysfs.so"* ]] || export LD_PRELOAD=$cxi/sysfs.so${LD_PRELOAD:+:$LD_PRELOAD}

# As Slurm sets them: the step's VNI, then the job's; and a service on each NIC.
export SLINGSHOT_VNIS=${SLINGSHOT_VNIS-1025,1024}
export SLINGSHOT_DEVICES=${SLINGSHOT_DEVICES-cxi0,cxi1,cxi2,cxi3,cxi4}
export SLINGSHOT_SVC_IDS=${SLINGSHOT_SVC_IDS-5,6,7,8,9}
export SLINGSHOT_TCS=${SLINGSHOT_TCS-0x0a}
