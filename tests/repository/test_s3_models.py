"""bbpipe's loader must give botocore just what botocore's own loader would."""

import pytest
from botocore.exceptions import DataNotFoundError
from botocore.loaders import create_loader

from bbpipe.repository.stores.s3_models import quick_loader


@pytest.mark.parametrize("service", ["s3", "sts"])
@pytest.mark.parametrize("kind", ["service-2", "endpoint-rule-set-1", "paginators-1"])
def test_models_are_botocores_own(service, kind):
    expected = create_loader().load_service_model(service, kind)
    assert quick_loader(None).load_service_model(service, kind) == expected


def test_users_data_path_comes_first(tmp_path):
    (tmp_path / "endpoints.json").write_text('{"partitions": []}')
    assert quick_loader(str(tmp_path)).load_data("endpoints") == {"partitions": []}


@pytest.mark.parametrize("service, kind", [("nothing", "service-2"), ("s3", "nothing-1")])
def test_absent_model_is_the_error_that_botocore_expects(service, kind):
    with pytest.raises(DataNotFoundError):
        quick_loader(None).load_service_model(service, kind)
