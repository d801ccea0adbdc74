import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from labkit import InputError, Study

CELL = 'study = "rag/main"\nscale = "quick"\nparams = None\nsettings = {}\nout = "results"\n'


@pytest.fixture
def run_cells():
    shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))

    def run(*cells):
        for cell in cells:
            shell.run_cell(cell, store_history=True)
        return Study.from_notebook().results().runs[0].settings

    yield run
    shell.restore_sys_module_state()
    InteractiveShell.clear_instance()


def test_a_second_run_all_sees_only_the_latest_cell(run_cells):
    injected = "# Parameters\nsample = 11\nPAPERMILL_OUTPUT_PATH = 'x'\n"
    assert run_cells(CELL, injected, "unrelated = 1").sample == 11
    assert run_cells(CELL + "n_epochs = 3", "other = 2").n_epochs == 3
    again = run_cells(CELL)
    assert (again.sample, again.n_epochs) == (
        Study("rag/main").results().runs[0].settings.sample,
        10,
    )


def test_a_params_file_sets_the_scale_unless_one_was_passed(run_cells):
    cell = CELL.replace("None", '"rag/real_1000"')
    assert run_cells(cell).dataset == "hotpotqa"
    assert run_cells(cell, '# Parameters\nstudy = "rag/main"\nscale = "quick"').dataset == "builtin"


def test_without_a_parameters_cell_it_says_so(run_cells):
    with pytest.raises(InputError, match="no parameters cell"):
        run_cells("x = 1")
