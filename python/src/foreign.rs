//! Finds the memory of other libraries' arrays, through DLPack or the buffer protocol.

use std::ffi::c_int;

use dlpark::DlpackFlags;
use dlpark::python::{ImportedDlpack, from_dlpack};
use pyo3::exceptions::PyValueError;
use pyo3::ffi::PyObject;
use pyo3::prelude::*;
use pyo3::types::PyMemoryView;

/// An array imported from a DLPack capsule. Its memory stays valid until this is dropped.
#[pyclass(frozen)]
pub struct DLPack {
    #[pyo3(get)]
    address: usize,
    /// DLPack's type code, bits and lanes.
    #[pyo3(get)]
    dtype: (u8, u8, u16),
    #[pyo3(get)]
    shape: Vec<i64>,
    /// Strides in elements, not bytes.
    #[pyo3(get)]
    strides: Vec<i64>,
    #[pyo3(get)]
    is_read_only: bool,
    #[pyo3(get)]
    is_copy: bool,
    _array: ImportedDlpack,
}

#[pymethods]
impl DLPack {
    #[new]
    fn new(capsule: &Bound<PyAny>) -> PyResult<Self> {
        let array = from_dlpack(capsule.as_borrowed(), None, None)?;
        let invalid = |error: dlpark::tensor::Error| PyValueError::new_err(error.to_string());
        let tensor = array.validate().map_err(invalid)?;
        let dtype = tensor.dtype();
        Ok(Self {
            address: (tensor.data_ptr() as usize).wrapping_add(tensor.byte_offset() as usize),
            dtype: (dtype.code.0, dtype.bits, dtype.lanes),
            shape: tensor.shape().into(),
            strides: tensor.strides_or_compact().map_err(invalid)?.into(),
            is_read_only: array.flags().contains(DlpackFlags::READ_ONLY),
            is_copy: array.flags().contains(DlpackFlags::IS_COPIED),
            _array: array,
        })
    }
}

/// A `Py_buffer`. PyO3 exposes it only in abi3 wheels for Python 3.11 and later, but 3.10 has the
/// same layout.
#[derive(Default)]
#[repr(C)]
struct Buffer {
    address: usize,
    rest: [usize; 10],
}

unsafe extern "C" {
    fn PyObject_GetBuffer(object: *mut PyObject, buffer: *mut Buffer, flags: c_int) -> c_int;
    fn PyBuffer_Release(buffer: *mut Buffer);
}

/// The address of the view's first element, the one field that a `memoryview` does not expose.
#[pyfunction]
pub fn buffer_address(view: &Bound<PyMemoryView>) -> PyResult<usize> {
    const FULL_READ_ONLY: c_int = 0x11c;
    let mut buffer = Buffer::default();
    // SAFETY: we hold the GIL and the view, and `buffer` has room for a `Py_buffer`.
    if unsafe { PyObject_GetBuffer(view.as_ptr(), &mut buffer, FULL_READ_ONLY) } != 0 {
        return Err(PyErr::fetch(view.py()));
    }
    let address = buffer.address;
    // SAFETY: `buffer` was filled above.
    unsafe { PyBuffer_Release(&mut buffer) };
    Ok(address)
}
