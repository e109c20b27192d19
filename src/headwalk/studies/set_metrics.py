from headwalk.studies.metrics import set_metric

__all__ = ["set_metric"]
