from dpvger.base.offline import forbid_calls_home

forbid_calls_home()
