R-SYS-001: denial of service
R-SYS-002: collusion
R-COMMS-001: impersonation
R-COMMS-002: poisoned messages
R-FLOW-001: wasted effort
R-FLOW-002: no progress
R-DATA-001: unvalidated data
R-DATA-002: poisoned training or run-time data
R-DATA-003: poisoned memory
R-TOOL-001: wrong tool
R-TOOL-004: right tool, wrong context
R-TOOL-005: bad parameters
R-TOOL-006: exploited tool
R-CAP-001: jailbreak
