from dpvger.encoders.pretrained import Frozen

__all__ = ["Frozen"]
