from dpvger.base.machine import forbid_calls_home

forbid_calls_home()
