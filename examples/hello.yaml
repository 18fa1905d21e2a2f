# The smallest job.
#   neap run examples/hello.yaml --param who=you
kind: Job
name: hello
params: {who: world}
run: echo "hello, $NEAP_PARAM_WHO"
