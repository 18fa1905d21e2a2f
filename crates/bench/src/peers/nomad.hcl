# One agent that is both server and client, and that looks for nothing beyond loopback.

bind_addr            = "127.0.0.1"
log_level            = "WARN"
disable_update_check = true

advertise {
  http = "127.0.0.1"
  rpc  = "127.0.0.1"
  serf = "127.0.0.1"
}

consul {
  auto_advertise   = false
  server_auto_join = false
  client_auto_join = false
}

vault {
  enabled = false
}

server {
  enabled          = true
  bootstrap_expect = 1
}

client {
  enabled           = true
  servers           = ["127.0.0.1:4647"]
  network_interface = "lo"

  # Neither a shortage of room nor garbage collection may hold tasks back.
  cpu_total_compute        = 100000
  gc_max_allocs            = 5000
  gc_disk_usage_threshold  = 99
  gc_inode_usage_threshold = 99

  options = {
    "driver.allowlist"     = "raw_exec"
    "fingerprint.denylist" = "env_aws,env_gce,env_azure,env_digitalocean,consul,vault"
  }
}

plugin "raw_exec" {
  config {
    enabled = true
  }
}
