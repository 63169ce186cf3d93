! kcompile springs.py --export springs --name springs --arg 'f64[N,3]' 'i64[2,E]'
! gfortran springs.f90 springs/springs.o && ./a.out
!
! Fortran's arrays are in column-major order, so their dimensions are those of the header in reverse. Indices count from 0.
program relax
  use, intrinsic :: iso_c_binding
  implicit none
  interface
    integer(c_int) function springs_run(n, e, positions, pairs, energy, forces, message) bind(c)
      import
      integer(c_int64_t), value :: n, e
      real(c_double), intent(in) :: positions(3, n)
      integer(c_int64_t), intent(in) :: pairs(e, 2)
      real(c_double), intent(out) :: energy, forces(3, n)
      character(kind=c_char), intent(out) :: message(*)
    end function
  end interface
  real(c_double) :: positions(3, 3) = reshape([0, 0, 0, 2, 0, 0, 2, 1, 0], [3, 3]), energy, forces(3, 3)
  integer(c_int64_t) :: pairs(2, 2) = reshape([0, 1, 1, 2], [2, 2])
  character(kind=c_char, len=1024) :: message
  integer :: step

  do step = 0, 100
    if (springs_run(3_c_int64_t, 2_c_int64_t, positions, pairs, energy, forces, message) /= 0) then
      error stop message(:index(message, c_null_char) - 1)
    end if
    if (mod(step, 100) == 0) print '(a, i0, a, f8.6)', 'step ', step, ': energy ', energy
    positions = positions + 0.1_c_double * forces
  end do
end program
