"""Mock models, servers, hosts and devices, which the tests, studies, benchmarks and rehearsal share."""
