//! Named tensors in registered memory, ours and a peer's.

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyEllipsis, PySlice};
use slingrail::Operation;
use slingrail::tensor::{self, DType, Index, Pages, RemoteTensors, Tensor, TensorInfo};

use crate::engine::{Engine, Peer};
use crate::errors::{Result, invalid};
use crate::transfer::Transfer;

/// A name, an address, a type, an element's size, a shape, strides in bytes, and whether it is writable.
pub type Description = (String, usize, String, usize, Vec<usize>, Vec<isize>, bool);

/// The page numbers of one side as 64-bit integers, and the length of the mask that gave them.
type Numbers<'py> = (Bound<'py, PyBytes>, Option<usize>);

/// Each tensor's name, shape and type.
type Listing = Vec<(String, Vec<usize>, String)>;

/// # Safety
///
/// As for `Tensor::from_raw`.
pub unsafe fn described(description: Description) -> Result<(String, Tensor)> {
    let (name, address, dtype, item_bytes, shape, strides, is_writable) = description;
    // SAFETY: the caller's promise.
    let it = unsafe { Tensor::from_raw(address, DType::new(dtype, item_bytes), &shape, &strides) }?;
    Ok((name, if is_writable { it } else { it.read_only() }))
}

fn listing(info: Vec<TensorInfo>) -> Listing {
    info.into_iter().map(|it| (it.name, it.shape, it.dtype)).collect()
}

fn index(parts: Vec<Bound<PyAny>>) -> Result<Vec<Index>> {
    let convert = |part: &Bound<PyAny>| -> PyResult<Index> {
        if part.is_instance_of::<PyEllipsis>() {
            return Ok(Index::Ellipsis);
        } else if !part.is_instance_of::<PySlice>() {
            return part.extract().map(Index::At);
        }
        let [mut start, mut stop, mut step] = [0; 3];
        // SAFETY: the object is a slice, and we hold the GIL. The call clamps huge numbers, and
        // gives them for `None` too, which then clip to the same positions.
        match unsafe { pyo3::ffi::PySlice_Unpack(part.as_ptr(), &mut start, &mut stop, &mut step) }
        {
            0 => Ok(Index::Slice { start: Some(start), stop: Some(stop), step }),
            _ => Err(PyErr::fetch(part.py())),
        }
    };
    let refuse = |error| invalid(format!("a slice cannot be used: {error}"));
    parts.iter().map(|it| convert(it).map_err(refuse)).collect()
}

/// The metadata of the engine that exported these tensors.
#[pyfunction]
pub fn engine_of(blob: &[u8]) -> Result<Vec<u8>> {
    Ok(tensor::engine_of(blob)?)
}

/// `pages` is the axis, the local page numbers and the remote ones.
#[pyfunction]
pub fn prepare(
    py: Python,
    writes: bool,
    peer: &Peer,
    pairs: Vec<(PyRef<Tensors>, PyRef<Remote>)>,
    pages: Option<(isize, Numbers, Numbers)>,
) -> Result<Transfer> {
    let numbers = |bytes: Bound<PyBytes>| {
        bytes.as_bytes().as_chunks().0.iter().map(|&it| i64::from_ne_bytes(it)).collect()
    };
    let pages = pages.map(|(axis, (ours, our_mask), (theirs, their_mask))| {
        Pages::new(axis, numbers(ours), numbers(theirs)).with_mask_lengths(our_mask, their_mask)
    });
    let operation = if writes { Operation::Write } else { Operation::Read };
    let pairs: Vec<_> = pairs.iter().map(|(ours, theirs)| (&ours.0, &theirs.0)).collect();
    py.detach(|| {
        let transfer = tensor::prepare(&*peer.0.get()?, operation, &pairs, pages)?;
        Ok(Transfer::new(transfer, pairs.iter().map(|&(_, theirs)| theirs.clone()).collect()))
    })
}

#[pyclass(frozen)]
pub struct Tensors(tensor::Tensors);

#[pymethods]
impl Tensors {
    /// The caller keeps the memory until `close` has returned.
    #[new]
    fn new(py: Python, engine: &Engine, listed: Vec<Description>) -> Result<Self> {
        // SAFETY: the caller keeps the memory until `close` has returned.
        let tensors = listed.into_iter().map(|it| unsafe { described(it) });
        let tensors = tensors.collect::<Result<Vec<_>>>()?;
        py.detach(|| Ok(Self(tensor::Tensors::register(&*engine.0.get()?, tensors)?)))
    }

    fn keep_metadata(&self, py: Python) {
        py.detach(|| self.0.keep_metadata());
    }

    /// Fails once the engine has been closed.
    fn metadata(&self, py: Python, engine: &Engine) -> Result<Vec<u8>> {
        let metadata = py.detach(|| self.0.metadata())?;
        engine.0.get().map(|_| metadata)
    }

    fn list(&self) -> Listing {
        listing(self.0.info())
    }

    fn select(&self, names: Vec<String>) -> Result<Self> {
        Ok(Self(self.0.select(&names)?))
    }

    fn index(&self, parts: Vec<Bound<PyAny>>) -> Result<Self> {
        Ok(Self(self.0.index(&index(parts)?)?))
    }

    fn close(&self, py: Python) {
        py.detach(|| self.0.close());
    }
}

#[pyclass(frozen)]
pub struct Remote(RemoteTensors);

#[pymethods]
impl Remote {
    #[new]
    fn new(peer: &Peer, blob: &[u8]) -> Result<Self> {
        Ok(Self(RemoteTensors::load(&*peer.0.get()?, blob)?))
    }

    fn list(&self) -> Listing {
        listing(self.0.info())
    }

    fn select(&self, names: Vec<String>) -> Result<Self> {
        Ok(Self(self.0.select(&names)?))
    }

    fn index(&self, parts: Vec<Bound<PyAny>>) -> Result<Self> {
        Ok(Self(self.0.index(&index(parts)?)?))
    }
}
