"""The kinds of generator. Each is a module that fits `dpvger.measure.kinds.Kind`."""
