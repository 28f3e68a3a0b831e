"""Redirects functions of the module `random` in place, so that `from random import random` is redirected too."""

from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF

cdef extern from "Python.h":
    ctypedef object (*PyCFunction)(PyObject *, PyObject *)
    ctypedef struct PyMethodDef:
        PyCFunction ml_meth
        int ml_flags
    ctypedef struct PyCFunctionObject:
        PyMethodDef *m_ml
    ctypedef struct PyMethodObject:
        PyObject *im_func
    bint PyCFunction_Check(object)
    bint PyMethod_Check(object)
    int METH_NOARGS, METH_O

cdef extern from *:
    """
    static PyObject *call_c_function(void *function, PyObject *self, PyObject *argument) {
        return ((PyCFunction) function)(self, argument);
    }
    """
    object call_c_function(void *function, PyObject *self, PyObject *argument)

cdef PyMethodDef[2] redirected
cdef void *originals[2]
cdef object current = None


cdef object call_original(int number, PyObject *generator, PyObject *argument):
    cdef object own = current.get(None)
    if own is not None:
        own = own.python_generator()
        generator = <PyObject *> own
    return call_c_function(originals[number], generator, argument)


cdef object call_random(PyObject *generator, PyObject *argument):
    return call_original(0, generator, argument)


cdef object call_getrandbits(PyObject *generator, PyObject *argument):
    return call_original(1, generator, argument)


cdef redirect(int number, function, PyCFunction replacement):
    cdef PyCFunctionObject *builtin = <PyCFunctionObject *> function
    if not PyCFunction_Check(function) or builtin.m_ml.ml_flags not in (METH_NOARGS, METH_O):
        raise TypeError(f"{function!r} is not a built-in method of at most one argument")
    originals[number] = <void *> builtin.m_ml.ml_meth
    redirected[number] = builtin.m_ml[0]
    redirected[number].ml_meth = replacement
    builtin.m_ml = &redirected[number]


def redirect_builtins(random, getrandbits, variable):
    """While the context variable is set, both draw from its `python_generator()`, which must be a random.Random."""
    global current
    if current is not None:
        raise RuntimeError("the functions have been redirected already")
    current = variable
    redirect(0, random, call_random)
    redirect(1, getrandbits, call_getrandbits)


def replace_function(method, function):
    """Makes a bound method call another function. The former one stays alive, since a call may be running it."""
    if not PyMethod_Check(method):
        raise TypeError(f"{method!r} is not a bound method")
    Py_INCREF(function)
    (<PyMethodObject *> method).im_func = <PyObject *> function
