"""The search for a workload under which a simpy model breaks its ceiling."""
