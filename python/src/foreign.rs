//! Where other libraries' arrays lie: by DLPack, and by the buffer protocol.

use std::ffi::c_int;

use dlpark::DlpackFlags;
use dlpark::python::{ImportedDlpack, from_dlpack};
use pyo3::exceptions::PyValueError;
use pyo3::ffi::PyObject;
use pyo3::prelude::*;
use pyo3::types::PyMemoryView;

/// An array that a DLPack capsule has lent us, until this is dropped.
#[pyclass(frozen)]
pub struct DLPack {
    #[pyo3(get)]
    address: usize,
    /// Its code, bits and lanes.
    #[pyo3(get)]
    dtype: (u8, u8, u16),
    #[pyo3(get)]
    shape: Vec<i64>,
    /// In elements.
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

/// A `Py_buffer`. PyO3 has it only in wheels that leave out Python 3.10, where it is the same.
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

/// The address of its first element, which is all that a `memoryview` does not tell.
#[pyfunction]
pub fn buffer_address(view: &Bound<PyMemoryView>) -> PyResult<usize> {
    const FULL_READ_ONLY: c_int = 0x11c;
    let mut buffer = Buffer::default();
    // SAFETY: we hold the GIL and the view, and the record has room for a `Py_buffer`.
    if unsafe { PyObject_GetBuffer(view.as_ptr(), &mut buffer, FULL_READ_ONLY) } != 0 {
        return Err(PyErr::fetch(view.py()));
    }
    let address = buffer.address;
    // SAFETY: it was filled above.
    unsafe { PyBuffer_Release(&mut buffer) };
    Ok(address)
}
